// The tools that the task servers of both eras offer, under the names that the conformance suite calls.
import { setTimeout as sleep } from "node:timers/promises";

export const POLL_MS = 100;

const said = (text) => ({ content: [{ type: "text", text }] });
const form = (field, type) => ({
  method: "elicitation/create",
  params: { message: `Your ${field}?`, requestedSchema: { type: "object", properties: { [field]: { type } } } },
});
const NAME = form("name", "string");
const CONFIRM = form("confirm", "boolean");

/**
 * `run` takes the arguments, and `ask`, which puts questions all at once and gives their answers.
 * A question in `first` is put before the task is made, and its answer joins the arguments.
 */
export const JOBS = {
  greet: { taskSupport: "forbidden", run: ({ name }) => said(`Hello, ${name}!`) },
  route: { taskSupport: "forbidden", takes: { region: { type: "string" } }, run: ({ region }) => said(`In ${region}.`) },
  slow_compute: { taskSupport: "optional", run: ({ seconds }) => sleep(seconds * 1000, said("Computed.")) },
  failing_job: { taskSupport: "required", run: () => ({ ...said("out of tea"), isError: true }) },
  protocol_error_job: {
    taskSupport: "optional",
    run: () => Promise.reject(Object.assign(new Error("out of order"), { code: -32603 })),
  },
  confirm_delete: { taskSupport: "optional", run: async (_, ask) => said(JSON.stringify(await ask(CONFIRM))) },
  multi_input: { taskSupport: "optional", run: async (_, ask) => said(JSON.stringify(await ask(NAME, CONFIRM))) },
  test_tool_with_task: { taskSupport: "required", first: NAME, run: ({ name }) => said(`Done for ${name}.`) },
};

export const inputSchemaOf = ({ takes = {} }) => ({ type: "object", properties: takes });
