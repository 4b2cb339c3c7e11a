"""`tree-tasks export`: an agent as a stock model in a folder, with its card."""

import shlex
import shutil
from pathlib import Path

from tree_tasks.cli.flags import Parser
from tree_tasks.cli.terminal import say
from tree_tasks.errors import InputError
from tree_tasks.storage.folders import OutputFolder


def main(argv: list[str]) -> None:
    parser = Parser(
        "tree-tasks export",
        description="Write an agent as a stock model with its card: the files that push would publish.",
        usage="%(prog)s MODEL FOLDER",
        example="bundled-chat runs/chat-agent",
    )
    parser.add_argument("model", metavar="MODEL", help="the output_dir of train, or a bundled agent")
    parser.add_argument("folder", metavar="FOLDER", help="where it goes")
    args = parser.parse_args(argv)
    from agents.families.loading import folder_of  # Only now, since these import torch.
    from hub_cards.contents import agent_contents

    source, folder = folder_of(args.model), OutputFolder(args.folder, "export")
    if not (source / "config.json").is_file():
        raise InputError(f"{args.model} holds no config.json; give a finished run, or a bundled agent.")
    files = agent_contents(source).files
    folder.require_free(*files)
    with folder.claim(), folder.writing("*") as staging:
        for name, data in files.items():
            (staging / name).parent.mkdir(exist_ok=True)
            if isinstance(data, Path):
                shutil.copyfile(data, staging / name)
            else:
                (staging / name).write_bytes(data)
    say(f"Wrote {shlex.quote(str(folder.path))}. Its README.md shows how to use it without tree-tasks.")
