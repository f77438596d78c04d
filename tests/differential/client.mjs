// The official TypeScript clients. Each line of input is a visit, as clients.py describes it.
// A legacy visit uses 1.x, unless its options name the one `revision` to offer, which only 2.x can do.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const require = createRequire(process.execPath);
const LIMIT = { timeout: 25_000 };
const part = (path) => require(`@modelcontextprotocol/sdk/${path}.js`);

const first = () => ({
  ...Object.assign({}, ...["index", "sse", "stdio", "streamableHttp"].map((name) => part(`client/${name}`))),
  form: part("types").ElicitRequestSchema,
  sample: part("types").CreateMessageRequestSchema,
  callTool: (client, params) => client.callTool(params, undefined, LIMIT),
});
const second = () => ({
  ...require("@modelcontextprotocol/client"),
  ...require("@modelcontextprotocol/client/stdio"),
  ...require("@modelcontextprotocol/client/ext/tasks"),
  form: "elicitation/create",
  sample: "sampling/createMessage",
  callTool: (client, params) => client.callTool(params, LIMIT),
});
const failure = ({ code, message, data }) => ({ error: { code, message, data } });

async function visit(target, era, steps, options) {
  const { revision, capabilities = { elicitation: { form: {} }, sampling: {} } } = options ?? {};
  const sdk = era === "modern" || revision ? second() : first();
  const tasks = era === "modern" && steps.includes("task") && new sdk.TasksClientExtension();
  const settings =
    era === "modern"
      ? { versionNegotiation: { mode: { pin: "2026-07-28" } }, extensions: tasks ? [tasks] : [] }
      : revision && { supportedProtocolVersions: [revision] };
  let client;

  function transport() {
    if (Array.isArray(target)) return new sdk.StdioClientTransport({ command: target[0], args: target.slice(1), stderr: "ignore" });
    return new (target.endsWith("/sse") ? sdk.SSEClientTransport : sdk.StreamableHTTPClientTransport)(new URL(target));
  }
  async function connect() {
    await client?.close();
    client = new sdk.Client({ name: "visitor", version: "1.0.0" }, { capabilities, ...settings });
    if (capabilities.elicitation) client.setRequestHandler(sdk.form, () => ({ action: "accept", content: { name: "ada" } }));
    if (capabilities.sampling) {
      client.setRequestHandler(sdk.sample, () => ({ role: "assistant", model: "none", content: { type: "text", text: "tea" } }));
    }
    await client.connect(transport(), LIMIT);
    return {};
  }
  async function take(step) {
    if (step === "reconnect") return connect();
    if (step === "list") return { tools: (await client.listTools(undefined, LIMIT)).tools };
    const params = { name: step === "task" ? "echo" : step, arguments: {} };
    if (!tasks) return sdk.callTool(client, params);
    const { task } = await tasks.callTool(params);
    return (await tasks.waitFor(task.taskId, { signal: AbortSignal.timeout(LIMIT.timeout) })).result;
  }

  try {
    await connect();
    const outcomes = [];
    for (const step of steps) outcomes.push(await take(step).catch(failure));
    return outcomes;
  } finally {
    await client.close();
  }
}

for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(await visit(...JSON.parse(line)).catch(failure)));
}
