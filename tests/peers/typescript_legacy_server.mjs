// A legacy-only server on the official TypeScript SDK 1.x: `typescript_legacy_server.mjs stdio|http|sse`.
import { randomUUID } from "node:crypto";
import { createRequire } from "node:module";

import { CAPABILITIES, HANDLERS } from "./typescript_offers.mjs";

const sdk = (path) => createRequire(process.execPath)(`@modelcontextprotocol/sdk/${path}.js`);
const { Server } = sdk("server/index");
const types = sdk("types");

const schemaOf = (method) => types.ClientRequestSchema.options.find(({ shape }) => shape.method.value === method);
const ANSWERS = {
  "elicitation/create": types.ElicitResultSchema,
  "sampling/createMessage": types.CreateMessageResultSchema,
  "roots/list": types.ListRootsResultSchema,
};

async function connect(transport) {
  const server = new Server({ name: "typescript-legacy", version: "1.0.0" }, { capabilities: CAPABILITIES });
  const subscribed = new Set();
  const era = ({ sendRequest, sendNotification, signal, _meta }) => ({
    signal,
    progressToken: _meta?.progressToken,
    capabilities: server.getClientCapabilities(),
    ask: (method, params) =>
      sendRequest(
        { method, params: params?.url ? { ...params, elicitationId: randomUUID() } : params },
        ANSWERS[method],
      ),
    notify: sendNotification,
    log: (data) => sendNotification({ method: "notifications/message", params: { level: "info", data } }),
    listChanged: (list) => server.notification({ method: `notifications/${list}/list_changed` }),
    updated: (uri) => subscribed.has(uri) && server.sendResourceUpdated({ uri }),
    notFound: (uri) => new types.McpError(-32002, "Resource not found", { uri }),
    hungUp: () => !server.transport,
  });
  const handlers = {
    ...HANDLERS,
    "resources/subscribe": ({ uri }) => (subscribed.add(uri), {}),
    "resources/unsubscribe": ({ uri }) => (subscribed.delete(uri), {}),
  };
  for (const [method, handle] of Object.entries(handlers)) {
    server.setRequestHandler(schemaOf(method), ({ params }, extra) => handle(params, era(extra)));
  }
  await server.connect(transport);
  return transport;
}

const sessions = new Map();

function streamable(app) {
  const { StreamableHTTPServerTransport } = sdk("server/streamableHttp");
  function open() {
    const transport = new StreamableHTTPServerTransport({
      sessionIdGenerator: randomUUID,
      onsessioninitialized: (id) => sessions.set(id, transport),
      onsessionclosed: (id) => sessions.delete(id),
    });
    return connect(transport);
  }
  return app.all("/mcp", async (request, response) => {
    const id = request.get("mcp-session-id");
    const transport = id ? sessions.get(id) : await open();
    if (transport) return transport.handleRequest(request, response, request.body);
    response.status(404).json({ jsonrpc: "2.0", id: null, error: { code: -32001, message: "Session not found" } });
  });
}

function sse(app) {
  const { SSEServerTransport } = sdk("server/sse");
  return app
    .get("/mcp", (_, response) => {
      const transport = new SSEServerTransport("/messages", response);
      sessions.set(transport.sessionId, transport);
      return connect(transport);
    })
    .post("/messages", (request, response) =>
      sessions.get(request.query.sessionId).handlePostMessage(request, response, request.body),
    );
}

if (process.argv[2] === "stdio") {
  const { StdioServerTransport } = sdk("server/stdio");
  await connect(new StdioServerTransport());
} else {
  const app = { http: streamable, sse }[process.argv[2]](sdk("server/express").createMcpExpressApp());
  const listener = app.listen(0, "127.0.0.1", () => console.log(`listening on 127.0.0.1:${listener.address().port}`));
}
