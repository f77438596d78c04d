// Preload (`node --import`) for a program that can only listen on every interface: it gets a free
// loopback port instead.
import { Server } from "node:net";

Server.prototype.listen = function (...args) {
  this.once("listening", () => console.log(`listening on ${this.address().address}:${this.address().port}`));
  if (typeof args.at(-1) === "function") this.once("listening", args.at(-1));
  // Given a host, `listen` binds only after a lookup, and the conformance suite reads its port at once.
  this._listen2("127.0.0.1", 0, 4);
  return this;
};
