// A modern-only server on the official TypeScript SDK 2.x: `modern_server.mjs stdio|http`.
import { randomBytes } from "node:crypto";
import { setImmediate } from "node:timers/promises";

import { sdk, serve } from "./modern_sdk.mjs";
import { CAPABILITIES, HANDLERS } from "./offers.mjs";

const codec = sdk.createRequestStateCodec({ key: randomBytes(32) });

/**
 * Run a handler from its start in each round. A question that was answered in this round or an earlier
 * one returns at once; any other never does, and the round ends with `input_required`.
 */
function replay(handle, { inputResponses, requestState }) {
  const answers = { ...inputResponses, ...requestState() };
  const inputRequests = {};
  const stuck = Promise.withResolvers();
  function ask(method, params = {}) {
    // The conformance suite wants the question for a name under `user_name`.
    const key = params.requestedSchema ? `user_${Object.keys(params.requestedSchema.properties)[0]}` : method;
    if (key in answers) return answers[key];
    inputRequests[key] = { method, params };
    stuck.resolve();
    return new Promise(() => {});
  }
  const asking = stuck.promise.then(async () => {
    await setImmediate();
    return sdk.inputRequired({ inputRequests, requestState: await codec.mint(answers) });
  });
  return Promise.race([handle(ask), asking]);
}

/** Over HTTP each request has a server of its own, and changes reach the listen streams by `bus`. */
function createServer(bus) {
  const server = new sdk.Server(
    { name: "typescript-modern", version: "1.0.0" },
    { capabilities: CAPABILITIES, requestState: { verify: codec.verify } },
  );
  const era = ({ signal, notify, log, envelope, _meta }) => ({
    signal,
    notify,
    progressToken: _meta?.progressToken,
    capabilities: envelope[sdk.CLIENT_CAPABILITIES_META_KEY],
    log: (data) => log("info", data),
    listChanged: (list) =>
      bus ? bus[`${list}Changed`]() : server.notification({ method: `notifications/${list}/list_changed` }),
    updated: (uri) => (bus ? bus.resourceUpdated(uri) : server.sendResourceUpdated({ uri })),
    notFound: (uri) => new sdk.ResourceNotFoundError(uri),
    hungUp: () => !bus && !server.transport, // Over HTTP, to hang up is to cancel.
  });
  for (const [method, handle] of Object.entries(HANDLERS)) {
    server.setRequestHandler(method, ({ params }, { mcpReq }) =>
      replay((ask) => handle(params, { ...era(mcpReq), ask }), mcpReq),
    );
  }
  return server;
}

serve(createServer);
