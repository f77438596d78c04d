"""Scripts that run as tasks."""

import itertools
from contextlib import suppress

from tests.support.puppet import META
from tests.support.puppet.script import NoReply, Run


class Task(Run):
    """A script that runs as a task, of its session's era."""

    def __init__(self, session, request, name):
        super().__init__(session, request)
        self.name, self.modern = name, session.modern
        self.id = None
        self.state, self.outcome = {"status": "working"}, None
        self.wanted, self.given = {}, []

    async def run(self, script):
        with suppress(NoReply):
            await self.play(script)
            self.finish({"result": self.session.plain_reply("tools/call", {}, self)["result"]})

    def finish(self, reply, status=None):
        if not self.outcome:
            self.outcome = reply
            self.state = {"status": status or ("failed" if "error" in reply else "completed")}
            self.session.changed.notify()
        raise NoReply

    def cancelled(self):
        self.finish({"error": {"code": -32603, "message": "Cancelled"}}, "cancelled")

    def status(self, message):
        self.state["statusMessage"] = message

    async def ask(self, method, params=None):
        if self.modern:
            self.wanted[f"q{len(self.answers)}"] = {"method": method, "params": params or {}}
            await self._until(lambda: self.given)
            self.answers.append(self.given.pop(0))
        else:
            await super().ask(
                method, (params or {}) | {"_meta": {META + "related-task": {"taskId": self.name}}}
            )

    def described(self):
        ms, now = "Ms" if self.modern else "", "2026-01-01T00:00:00Z"
        task = {"taskId": self.name, "createdAt": now, "lastUpdatedAt": now, **self.state}
        task |= {f"ttl{ms}": self.session.options["tasks"], f"pollInterval{ms}": 50}
        if self.modern and self.outcome and task["status"] != "cancelled":
            return task | self.outcome
        return (
            task | {"status": "input_required", "inputRequests": dict(self.wanted)} if self.wanted else task
        )


class Tasks:
    """With the option `tasks`, which is their TTL, the tool `job` runs as one whenever the client allows."""

    def __init__(self):
        self.all, self.numbers = {}, itertools.count(1)

    async def serve(self, session, request, script):
        method, params, modern = (request["method"], request.get("params", {}), session.modern)
        declared = params.get("_meta", {}).get(META + "clientCapabilities", {}).get("extensions", {})
        if params.get("name") == "job" and (META + "tasks" in declared if modern else "task" in params):
            task = Task(session, request, f"task-{next(self.numbers)}")
            self.all[task.name] = task
            created = task.described() | {"resultType": "task"} if modern else {"task": task.described()}
            session.send(request["id"], id=request["id"], result=created)
            await task.run(script)
        elif task := self.all.get(params.get("taskId")):
            if method == "tasks/cancel":
                with suppress(NoReply):
                    task.cancelled()
            for key, answer in params.get("inputResponses", {}).items():
                del task.wanted[key]
                task.given.append(answer)
                task.session.changed.notify()
            reply = {"result": task.described() | ({"resultType": "complete"} if modern else {})}
            if method == "tasks/result":
                if not await task.session.changed.until(lambda: task.outcome):
                    return True
                reply = task.outcome
            session.send(request["id"], id=request["id"], **reply)
        else:
            return False
        return True
