"""A perfect player that sees nothing but the text it is sent, and the formats it can answer in."""

import json
import re

from tests.support.server import LoopbackServer


def perfect_call(prompt, k=3):
    """At the n-th visit to an open node, go to child n."""
    seen = re.findall(r"(open|dead_end) (n\d+)", prompt)
    visits = seen.count(seen[-1])
    return ("down", {"child": visits}) if seen[-1][0] == "open" and visits <= k else ("up", {})


def perfect_move(prompt):
    """The same player, with the tool of examples/move_interface.py."""
    return "move", {"to": str(perfect_call(prompt)[1].get("child", "up"))}


def perfect_cd(prompt):
    """At the n-th listing of a folder, enter its n-th entry."""
    seen = re.findall(r"(?:open|dead_end) (n\d[\w/]*)(?:: (n\d+(?:, n\d+)*))?", prompt)
    paths = [*filter(None, seen[-1][1].split(", ")), ".."]
    return "cd", {"path": paths[seen.count(seen[-1]) - 1]}


def bare(name, arguments, keywords=False):
    values = (f"{key}=" * keywords + json.dumps(value) for key, value in arguments.items())
    return f"{name}({', '.join(values)})"


def gemma(name, arguments):
    quote = '<|"|>'
    values = (
        f"{key}:{quote + value + quote if isinstance(value, str) else value}"
        for key, value in arguments.items()
    )
    return f"<|tool_call>call:{name}{{{','.join(values)}}}<tool_call|>"


def hermes(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


FORMATS = {
    "bare": bare,
    "prose": lambda *call: f"Not down(1) again, nor up() yet. I choose {bare(*call)}.",
    "hermes": hermes,
    "reasoning": lambda *call: f"<think>Perhaps {hermes('down', {'child': 1})}?</think>\n{hermes(*call)}",
    "llama": lambda name, arguments: "<|python_tag|>" + json.dumps({"name": name, "parameters": arguments}),
    "pythonic": lambda *call: f"[{bare(*call, True)}]",
    "mistral": lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}",
    "xml": lambda name, arguments: (
        f"<tool_call><function={name}>"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>" for key, value in arguments.items())
        + "</function></tool_call>"
    ),
    "fenced": lambda name, arguments: (
        f"```json\n{json.dumps({'name': name, 'arguments': arguments}, indent=2)}\n```"
    ),
    "harmony": lambda name, arguments: (
        "<|channel|>analysis<|message|>Not up(), nor down(1).<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.{name} <|constrain|>json<|message|>{json.dumps(arguments)}<|call|>"
    ),
    "harmony-stripped": lambda name, arguments: (
        f"analysisNot up(), nor down(1).assistantcommentary to=functions.{name} json{json.dumps(arguments)}"
    ),
    "glm": lambda name, arguments: (
        f"down(1) was a leaf.<tool_call>{name}"
        + "".join(
            f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items()
        )
        + "</tool_call>"
    ),
    "deepseek": lambda name, arguments: (
        f"<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{json.dumps(arguments)}<｜tool▁call▁end｜>"
    ),
    "kimi": lambda name, arguments: (
        f"◁think▷up()?◁/think▷<|tool_call_begin|>functions.{name}:0<|tool_call_argument_begin|>"
        f"{json.dumps(arguments)}<|tool_call_end|>"
    ),
    "gemma": gemma,
    "cohere": lambda name, arguments: (
        "<|START_THINKING|>up()?<|END_THINKING|><|START_ACTION|>"
        + json.dumps([{"tool_call_id": "0", "tool_name": name, "parameters": arguments}])
    ),
    "react": lambda name, arguments: f"Thought: on.\nAction: {name}\nAction Input: {json.dumps(arguments)}",
}


class ScriptedEndpoint(LoopbackServer):
    """An OpenAI-style server. `fault(request)` may return a response to send instead."""

    def __init__(self, style="native", shows_calls=True):
        super().__init__()
        self.player = perfect_call
        self.style, self.shows_calls, self.fault, self.requests = style, shows_calls, lambda request: None, []
        self.base_url = f"{self.url}/v1"

    def respond(self, method, path, headers, body):
        request = json.loads(body)
        self.requests.append(request)
        if headers["Authorization"] == "Bearer wrong-key":
            return 401, {"error": {"message": "Incorrect API key wrong-key"}}
        if request["model"] != "scripted":
            return 404, {"error": {"message": "no such model"}}
        if response := self.fault(request):
            return response
        return self.answer(request)

    def answer(self, request):
        shown = [
            (m["content"], m.get("tool_calls") if self.shows_calls else None) for m in request["messages"]
        ]
        name, arguments = self.player(" ".join(content or "" for content, _ in shown))
        if self.style == "native":
            function = {"name": name, "arguments": json.dumps(arguments)}
            message = {"content": None, "tool_calls": [{"id": "1", "type": "function", "function": function}]}
        else:
            message = {"content": FORMATS[self.style](name, arguments)}
        return completion(message, prompt_tokens=len(str(shown)) // 4)


def completion(message, finish_reason="stop", prompt_tokens=1):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", **message}}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 5, "total_tokens": prompt_tokens + 5}
    return 200, {
        "id": "1",
        "object": "chat.completion",
        "created": 0,
        "model": "scripted",
        "choices": [choice],
        "usage": usage,
    }


def failure(status, message="try later"):
    return status, {"error": {"message": message}}, {"retry-after-ms": 1}


def in_game(request):
    """Whether a request is a move, and not part of the check before the run."""
    return bool(request.get("seed"))
