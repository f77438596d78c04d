// The official TypeScript SDK 1.x, and its transports for a legacy-only server.
import { randomUUID } from "node:crypto";
import { createRequire } from "node:module";

export const sdk = (path) => createRequire(process.execPath)(`@modelcontextprotocol/sdk/${path}.js`);
export const schemaOf = (method) =>
  sdk("types").ClientRequestSchema.options.find(({ shape }) => shape.method.value === method);

const sessions = new Map();

function streamable(app, connect) {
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

function sse(app, connect) {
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

/** Give each session a server of its own, over the transport that the command line names. */
export async function serve(createServer) {
  const connect = (transport) => createServer().connect(transport).then(() => transport);
  if (process.argv[2] === "stdio") return connect(new (sdk("server/stdio").StdioServerTransport)());
  const app = { http: streamable, sse }[process.argv[2]](sdk("server/express").createMcpExpressApp(), connect);
  const listener = app.listen(0, "127.0.0.1", () => console.log(`listening on 127.0.0.1:${listener.address().port}`));
}
