// The published MCP Apps example, served to modern clients only: `modern_app_server.mjs stdio|http`.
// Its 2.x releases are built on the SDK 2.x, but their own entry point speaks only the legacy era.
import { require, serve } from "./modern_sdk.mjs";

const { createServer } = require("@modelcontextprotocol/server-basic-vanillajs");
// It bundles its own copy of the SDK, whose `McpServer` ours would not know to unwrap.
serve(() => createServer().server);
