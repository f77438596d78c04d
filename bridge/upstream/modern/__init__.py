"""Upstream sessions with modern servers.

session.py      `ModernSession`: a process or URL that is known to speak the modern era
call.py         one call: its `_meta` and headers, and the questions that the bridge answers itself
task_runner.py  follows a server's task to its end, for a legacy client
"""
