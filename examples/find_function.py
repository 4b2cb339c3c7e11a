"""An exported chat agent looks for a function: `python find_function.py MODEL FOLDER "what it does"`."""

import ast
import json
import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

RULES = 'Find what is described. Use "back" to go up. Never enter the same place twice.'
NAME = {"type": "string", "description": 'A listed name, or "back" to go up.'}
PARAMETERS = {"type": "object", "properties": {"name": NAME}, "required": ["name"]}
TOOL = {"type": "function", "function": {"name": "enter", "description": "Go on.", "parameters": PARAMETERS}}


def children(node: Path | ast.AST) -> dict[str, Path | ast.AST]:
    if isinstance(node, Path) and node.is_dir():
        return {path.name: path for path in node.glob("[!._]*") if path.is_dir() or path.suffix == ".py"}
    inner = ast.parse(node.read_bytes()) if isinstance(node, Path) else node
    parts = inner.body if isinstance(inner, ast.Module | ast.ClassDef) else []
    return {part.name: part for part in parts if isinstance(part, ast.FunctionDef | ast.ClassDef)}


model_name, folder, query = sys.argv[1:]
tokenizer, model = AutoTokenizer.from_pretrained(model_name), AutoModelForCausalLM.from_pretrained(model_name)
trail: dict[str, Path | ast.AST] = {Path(folder).resolve().name: Path(folder)}
chat = [{"role": "system", "content": RULES}]
for turn in range(20):
    place, node = list(trail.items())[-1]
    entries = children(node)
    print("Candidate:" if isinstance(node, ast.FunctionDef) else "At", place)
    seen = f"At {place}. " + (f"Contains: {', '.join(sorted(entries))}" if entries else "Nothing here.")
    role, text = ("tool", seen) if turn else ("user", f"Find: {json.dumps(query)} {seen}")
    chat.append({"role": role, "content": text})
    inputs = tokenizer.apply_chat_template(chat, [TOOL], add_generation_prompt=True, return_tensors="pt")
    prompt = inputs["input_ids"][0]
    written = model.generate(**inputs)[0, len(prompt) :]
    chat.append(reply := tokenizer.parse_response(written, prefix=prompt, tools=[TOOL]))
    if not reply.get("tool_calls"):
        sys.exit("The agent wrote no call.")
    if (name := reply["tool_calls"][0]["function"]["arguments"].get("name")) in entries:
        trail[f"{place}/{name}"] = entries[name]
    elif len(trail) > 1:
        trail.popitem()
