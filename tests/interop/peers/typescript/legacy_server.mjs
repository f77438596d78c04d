// A legacy-only server on the official TypeScript SDK 1.x: `legacy_server.mjs stdio|http|sse`.
import { randomUUID } from "node:crypto";

import { schemaOf, sdk, serve } from "./legacy_sdk.mjs";
import { CAPABILITIES, HANDLERS } from "./offers.mjs";

const { Server } = sdk("server/index");
const types = sdk("types");

const ANSWERS = {
  "elicitation/create": types.ElicitResultSchema,
  "sampling/createMessage": types.CreateMessageResultSchema,
  "roots/list": types.ListRootsResultSchema,
};

function createServer() {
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
  return server;
}

await serve(createServer);
