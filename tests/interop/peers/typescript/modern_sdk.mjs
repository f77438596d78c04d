// The official TypeScript SDK 2.x, and its transports: for the modern era only, unless `eras` is `{}`.
import { createRequire } from "node:module";

export const require = createRequire(process.execPath);
export const sdk = require("@modelcontextprotocol/server");

/** Serve over the transport that the command line names. Over HTTP, `createServer` is given the bus of changes. */
export function serve(createServer, eras = { legacy: "reject" }) {
  if (process.argv[2] === "stdio") {
    require("@modelcontextprotocol/server/stdio").serveStdio(() => createServer(), eras);
  } else {
    const handler = sdk.createMcpHandler(() => createServer(handler.notify), eras);
    const options = { fetch: (request) => handler.fetch(request), hostname: "127.0.0.1", port: 0 };
    require("@hono/node-server").serve(options, ({ port }) => console.log(`listening on 127.0.0.1:${port}`));
  }
}
