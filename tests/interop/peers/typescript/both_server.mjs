// A stock server on the TypeScript SDK 2.x, which speaks both eras: `both_server.mjs stdio|http JOURNAL`.
// Its tools are those of python/both_server.py, but for the one with resolvers, which this SDK lacks.
import { appendFileSync } from "node:fs";

import { require, sdk, serve } from "./modern_sdk.mjs";

const { z } = require("zod");
const FORM = { message: "Your name?", requestedSchema: { type: "object", properties: { name: { type: "string" } } } };
const SAMPLE = { messages: [{ role: "user", content: { type: "text", text: "tea" } }], maxTokens: 9 };
const VISIT = { mode: "url", message: "Sign in.", url: "https://login.example/", elicitationId: "1" };

const TOOLS = {
  plain: () => "plain",
  requests_form: async (request) => (await request.elicitInput(FORM)).content.name,
  requests_sample: async (request) => (await request.requestSampling(SAMPLE)).content.text,
  requests_roots: async (_, server) => (await server.listRoots()).roots[0].uri,
  requests_url: async (request) => (await request.elicitInput(VISIT)).action,
  catches_form: (request) => TOOLS.requests_form(request).catch(({ message }) => `Could not ask: ${message}`),
  raises_url() {
    throw new sdk.UrlElicitationRequiredError([VISIT]);
  },
  returns_form: ({ inputResponses }) =>
    inputResponses?.name.content.name ?? sdk.inputRequired({ inputRequests: { name: sdk.inputRequired.elicit(FORM) } }),
};

function createServer() {
  const server = new sdk.McpServer({ name: "typescript-both", version: "1.0.0" });
  for (const [name, body] of Object.entries(TOOLS)) {
    server.registerTool(name, { inputSchema: z.object({ call: z.string() }) }, async ({ call }, { mcpReq }) => {
      if (!mcpReq.inputResponses) appendFileSync(process.argv[3], `${call}\n`);
      const result = await body(mcpReq, server.server);
      return typeof result === "string" ? { content: [{ type: "text", text: result }] } : result;
    });
  }
  return server;
}

serve(createServer, {});
