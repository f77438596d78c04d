// A legacy-only server on the official TypeScript SDK 1.x, over Streamable HTTP. It offers what the
// conformance suite's required scenarios call for, those of 2025-11-25 and those of 2026-07-28. Where
// the latter expect `input_required`, it asks as any legacy server does.
import { randomUUID } from "node:crypto";
import { createRequire } from "node:module";
import { setTimeout as sleep } from "node:timers/promises";

const require = createRequire(process.execPath);
const { Server } = require("@modelcontextprotocol/sdk/server/index.js");
const { createMcpExpressApp } = require("@modelcontextprotocol/sdk/server/express.js");
const { StreamableHTTPServerTransport } = require("@modelcontextprotocol/sdk/server/streamableHttp.js");
const types = require("@modelcontextprotocol/sdk/types.js");

const PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==";
const WAV = "UklGRiYAAABXQVZFZm10IBAAAAABAAEAQB8AAEAfAAABAAgAZGF0YQIAAACAgA==";
const STRING = { type: "string" };

const text = (text) => ({ type: "text", text });
const image = { type: "image", mimeType: "image/png", data: PNG };
const embedded = (uri) => ({ type: "resource", resource: { uri, mimeType: "text/plain", text: "Embedded." } });
const content = (...content) => ({ content });
const report = (label, answer) => content(text(`${label}: ${JSON.stringify(answer)}`));
const messages = (...blocks) => ({ messages: blocks.map((content) => ({ role: "user", content })) });
const titled = (...values) => values.map((value) => ({ const: value, title: value.toUpperCase() }));
const strings = (names) => Object.fromEntries(names.map((name) => [name, STRING]));

/** What a handler can do toward the client, on its own request's stream. */
function peer(server, { sendRequest, sendNotification, _meta }) {
  const notify = (name, params) => sendNotification({ method: `notifications/${name}`, params });
  return {
    server,
    elicit: (message, properties, required) =>
      sendRequest(
        { method: "elicitation/create", params: { message, requestedSchema: { type: "object", properties, required } } },
        types.ElicitResultSchema,
      ),
    sample: (prompt) =>
      sendRequest(
        { method: "sampling/createMessage", params: { ...messages(text(prompt)), maxTokens: 100 } },
        types.CreateMessageResultSchema,
      ),
    roots: () => sendRequest({ method: "roots/list" }, types.ListRootsResultSchema),
    log: (data) => notify("message", { level: "info", data }),
    progress: (progress) =>
      _meta?.progressToken !== undefined &&
      notify("progress", { progressToken: _meta.progressToken, progress, total: 100 }),
  };
}

async function paced(send, ...values) {
  for (const value of values) {
    await send(value);
    await sleep(50);
  }
  return content(text("Done."));
}

const askName = ({ elicit }) => elicit("Your name?", { name: STRING }, ["name"]);
const greet = async (peer) => content(text(`Hello, ${(await askName(peer)).content?.name}!`));
const confirm = async ({ elicit }) => report("state-ok", await elicit("Go on?", { ok: { type: "boolean" } }, ["ok"]));
const sampled = async ({ sample }, { prompt = "Name a city." }) => report("LLM response", await sample(prompt));
const logged = ({ log }) => paced(log, "Tool execution started", "Tool processing data", "Tool execution completed");

// The required string arguments of the tools and prompts that take any.
const ARGUMENTS = {
  test_sampling: ["prompt"],
  test_elicitation: ["message"],
  test_prompt_with_arguments: ["arg1", "arg2"],
  test_prompt_with_embedded_resource: ["resourceUri"],
};

const TOOLS = {
  test_simple_text: () => content(text("Plain text.")),
  test_image_content: () => content(image),
  test_audio_content: () => content({ type: "audio", mimeType: "audio/wav", data: WAV }),
  test_embedded_resource: () => content(embedded("test://embedded-resource")),
  test_multiple_content_types: () => content(text("Three kinds."), image, embedded("test://mixed-content-resource")),
  test_error_handling: () => ({ isError: true, ...content(text("This tool always fails.")) }),
  test_tool_with_progress: ({ progress }) => paced(progress, 0, 50, 100),

  // For 2025-11-25.
  test_tool_with_logging: logged,
  test_sampling: sampled,
  test_elicitation: async ({ elicit }, { message }) =>
    report("User response", await elicit(message, strings(["username", "email"]), ["username", "email"])),
  test_elicitation_sep1034_defaults: async ({ elicit }) =>
    report(
      "Elicitation completed",
      await elicit("Every field has a default.", {
        name: { type: "string", default: "John Doe" },
        age: { type: "integer", default: 30 },
        score: { type: "number", default: 95.5 },
        status: { type: "string", enum: ["active", "inactive", "pending"], default: "active" },
        verified: { type: "boolean", default: true },
      }),
    ),
  test_elicitation_sep1330_enums: async ({ elicit }) =>
    report(
      "Elicitation completed",
      await elicit("Every kind of choice.", {
        untitledSingle: { type: "string", enum: ["option1", "option2", "option3"] },
        titledSingle: { type: "string", oneOf: titled("value1", "value2", "value3") },
        legacyEnum: { type: "string", enum: ["opt1", "opt2", "opt3"], enumNames: ["One", "Two", "Three"] },
        untitledMulti: { type: "array", items: { type: "string", enum: ["option1", "option2", "option3"] } },
        titledMulti: { type: "array", items: { anyOf: titled("value1", "value2", "value3") } },
      }),
    ),

  // For 2026-07-28.
  test_missing_capability: sampled,
  test_streaming_elicitation: greet,
  test_logging_tool: ({ log }) => log("Nobody asked for this.").then(() => content(text("Done."))),
  test_trigger_tool_change: ({ server }) => server.sendToolListChanged().then(() => content(text("Sent."))),
  test_trigger_prompt_change: ({ server }) => server.sendPromptListChanged().then(() => content(text("Sent."))),
  test_input_required_result_elicitation: greet,
  test_input_required_result_sampling: sampled,
  test_input_required_result_list_roots: async ({ roots }) => report("Roots", await roots()),
  test_input_required_result_request_state: confirm,
  test_input_required_result_tampered_state: confirm,
  test_input_required_result_multiple_inputs: async (peer) =>
    report("Answers", await Promise.all([askName(peer), peer.sample("Say hello."), peer.roots()])),
  test_input_required_result_multi_round: async (peer) =>
    report("Answers", [await askName(peer), await peer.elicit("Your colour?", { color: STRING }, ["color"])]),
  test_input_required_result_capabilities: async (peer) => {
    const { elicitation, sampling } = peer.server.getClientCapabilities();
    return report("Answers", await Promise.all([elicitation && askName(peer), sampling && peer.sample("Say hello.")]));
  },
};

const PROMPTS = {
  test_simple_prompt: () => messages(text("A plain prompt.")),
  test_prompt_with_arguments: (_, { arg1, arg2 }) => messages(text(`arg1='${arg1}', arg2='${arg2}'`)),
  test_prompt_with_embedded_resource: (_, { resourceUri }) => messages(embedded(resourceUri), text("Read it.")),
  test_prompt_with_image: () => messages(image, text("Describe it.")),
  test_input_required_result_prompt: async ({ elicit }) =>
    messages(text(`Context: ${(await elicit("Which context?", { context: STRING }, ["context"])).content?.context}`)),
};

const RESOURCES = {
  "test://static-text": { mimeType: "text/plain", text: "Static text." },
  "test://static-binary": { mimeType: "image/png", blob: PNG },
  "test://watched-resource": { mimeType: "text/plain", text: "Never changes." },
};

function read(uri) {
  const id = uri.match(/^test:\/\/template\/([^/]+)\/data$/)?.[1];
  const body = id ? { mimeType: "application/json", text: JSON.stringify({ id }) } : RESOURCES[uri];
  if (!body) throw new types.McpError(-32002, "Resource not found");
  return { contents: [{ uri, ...body }] };
}

function createServer() {
  const capabilities = {
    tools: { listChanged: true },
    prompts: { listChanged: true },
    resources: { subscribe: true },
    logging: {},
    completions: {},
  };
  const server = new Server({ name: "legacy-conformance", version: "1.0.0" }, { capabilities });
  const list = (table, describe) =>
    Object.keys(table).map((name) => ({ name, description: name, ...describe(ARGUMENTS[name] ?? [], name) }));
  const run = (table) => (params, extra) => {
    if (!Object.hasOwn(table, params.name)) throw new types.McpError(-32602, `Unknown name: ${params.name}`);
    return table[params.name](peer(server, extra), params.arguments ?? {});
  };
  const handlers = {
    ListTools: () => ({
      tools: list(TOOLS, (required) => ({ inputSchema: { type: "object", properties: strings(required), required } })),
    }),
    CallTool: run(TOOLS),
    ListPrompts: () => ({
      prompts: list(PROMPTS, (names) => ({ arguments: names.map((name) => ({ name, required: true })) })),
    }),
    GetPrompt: run(PROMPTS),
    ListResources: () => ({ resources: list(RESOURCES, (_, uri) => ({ uri })) }),
    ListResourceTemplates: () => ({ resourceTemplates: [{ name: "data", uriTemplate: "test://template/{id}/data" }] }),
    ReadResource: ({ uri }) => read(uri),
    Subscribe: () => ({}),
    Unsubscribe: () => ({}),
    Complete: ({ argument }) => ({ completion: { values: [`${argument.value}1`, `${argument.value}2`] } }),
  };
  for (const [name, handle] of Object.entries(handlers)) {
    server.setRequestHandler(types[`${name}RequestSchema`], ({ params }, extra) => handle(params, extra));
  }
  return server;
}

const sessions = new Map();

async function openSession() {
  const transport = new StreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    onsessioninitialized: (id) => sessions.set(id, transport),
    onsessionclosed: (id) => sessions.delete(id),
  });
  await createServer().connect(transport);
  return transport;
}

const listener = createMcpExpressApp()
  .all("/mcp", async (request, response) => {
    const id = request.get("mcp-session-id");
    const transport = id ? sessions.get(id) : await openSession();
    if (transport) return transport.handleRequest(request, response, request.body);
    response.status(404).json({ jsonrpc: "2.0", id: null, error: { code: -32001, message: "Session not found" } });
  })
  .listen(0, "127.0.0.1", () => console.log(`listening on 127.0.0.1:${listener.address().port}`));
