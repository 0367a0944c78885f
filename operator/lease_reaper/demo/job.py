"""The Ray driver program that a `Driver` controls.

The program reads Python code from stdin, and writes each result to stdout as a line of JSON. It
imports only Ray and the standard library, so it runs in the environment of any Ray version.
"""

import ast
import json
import os
import sys
import traceback
from typing import Any

import ray


class Model:
    def pid(self) -> int:
        return os.getpid()


# The actor class is made only once, so that all requests for the same resources wait in one queue,
# in order.
RemoteModel = ray.remote(Model)
# The handles are kept because old versions of Ray end an actor whose handle is dropped.
actors: dict[str, Any] = {}


def start(name: str, **options: Any) -> None:
    """Request an actor, which gets one GPU and one CPU unless the options say otherwise."""
    options = {"num_gpus": 1, "num_cpus": 1, **options}
    actors[name] = RemoteModel.options(name=name, **options).remote()


def pid_of(name: str, timeout_seconds: float = 1) -> int | None:
    """Return an actor's pid, or None if the actor does not answer in time, as before it starts."""
    try:
        return int(ray.get(actors[name].pid.remote(), timeout=timeout_seconds))
    except ray.exceptions.GetTimeoutError:
        return None


def free(resource: str) -> float:
    return float(ray.available_resources().get(resource, 0))


def _evaluate(code: str) -> object:
    statements = ast.parse(code).body
    last = statements.pop() if isinstance(statements[-1], ast.Expr) else None
    exec(compile(ast.Module(statements, []), "<driver>", "exec"), globals())
    if isinstance(last, ast.Expr):
        return eval(compile(ast.Expression(last.value), "<driver>", "eval"), globals())
    return None


def _serve(address: str, node_ip: str) -> None:
    # Stdout is reserved for the replies, so send whatever Ray prints to stderr.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Disable the thread that prints Ray's warnings. It keeps a core busy for as long as the GCS is
    # down.
    ray._private.worker.listen_error_messages = lambda *_: None
    ray.init(address=address, _node_ip_address=node_ip, namespace="demo", log_to_driver=False)
    for line in sys.stdin:
        try:
            reply = {"value": _evaluate(json.loads(line))}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply, default=repr), file=replies, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
