"""Publishing a folder on the Hugging Face Hub, in one commit."""

import json
import re
import shlex
import tempfile
from fnmatch import fnmatch
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple, cast

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import BadRequestError, HFValidationError
from huggingface_hub.utils import httpx, validate_repo_id

from agents.bundled import folder_of
from hub_cards.cards import HERE, card_configs, read_card
from hub_cards.commands import PushOptions
from hub_cards.contents import Contents, dataset_descriptions, gather
from hub_cards.dataset import MANIFEST_FILE
from hub_cards.leaderboard import BENCHMARK_FILE, SCORES_FILE, scores_file
from tree_tasks.cli.terminal import program
from tree_tasks.errors import InputError, first_line, warn
from tree_tasks.sources.task_files import FilePath
from tree_tasks.storage.files import JsonObject, read_json
from tree_tasks.storage.folders import CARD_FILE

_FAILURES = (httpx.HTTPError, OSError, RuntimeError, ValueError)
_RIVALS = {"results": f".*/{MANIFEST_FILE}", "dataset": r"results\.json", "playground": r"app\.py|Dockerfile"}
"""For a kind of folder, the files which show that a repository holds something else."""


class Pushed(NamedTuple):
    """What `push` published, or would publish."""

    files: dict[str, int]
    """The size of each file, by its path in the repository."""
    url: str | None
    """The commit; None in a dry run."""
    card: str


def push(folder: FilePath, repo_id: str, **settings: Any) -> Pushed:
    """Publish an agent, a dataset, evaluation results or a playground.

    The keywords are the flags of `tree-tasks push`, and `token`. An agent first plays the Hub dataset
    `dataset_id`, if given, for its leaderboards. Otherwise a dry run needs no token and no network.
    """
    repository = Repository(repo_id, **settings)
    path = folder_of(folder)
    with tempfile.TemporaryDirectory() as scratch:
        contents = gather(path, Path(scratch))
        files = contents.files
        if repository.dataset_id:
            if contents.kind != "agent":
                raise InputError(f"dataset_id gives an agent's scores, but {path} holds no agent.")
            if not repository.dry_run:
                repository.check_access()
            files[SCORES_FILE] = scores_file(path, repository.dataset_id, repository.token)
        url = None if repository.dry_run else repository.publish(path, contents)
        sizes = {
            name: len(data) if isinstance(data, bytes) else data.stat().st_size
            for name, data in files.items()
        }
        return Pushed(sizes, url, cast(bytes, files[CARD_FILE]).decode())


class Repository(PushOptions):
    """A repository on the Hub to publish to."""

    def __init__(self, repo_id: str, **settings: Any) -> None:
        """Keep the settings of `push`, and refuse a malformed `repo_id`. The Hub is not yet contacted."""
        super().__init__(repo_id, **settings)
        self._api = HfApi(token=self.token)
        try:
            validate_repo_id(repo_id)
        except HFValidationError:
            raise InputError(
                f"{repo_id!r} is not a repository id; use USER/NAME, in letters, digits, '-', '_' and '.'."
            ) from None

    def check_access(self) -> None:
        """Create the model repository if it is missing, and refuse unless the token may write to it."""
        try:
            self._create("model")
        except _FAILURES as error:
            raise InputError(f"cannot publish to {self.repo_id}: {_explain(error)}") from None

    def publish(self, folder: Path, contents: Contents) -> str:
        """Create the repository if need be, commit the folder's contents, and return the commit's URL.

        A failure is raised as an `InputError` that says how to retry.
        """
        try:
            self._create(contents.repo_type)
            return self._commit(folder, contents)
        except _FAILURES as error:
            retry = ["push", str(folder), "--private"] if self.private else ["push", str(folder)]
            for name in ("repo_id", "revision", "dataset_id"):
                if value := getattr(self, name):
                    retry += [f"--{name}", value]
            raise InputError(
                f"cannot publish to {self.repo_id}: {_explain(error)} Nothing in {folder} was changed. "
                f"To retry: {program()} {shlex.join(retry)}"
            ) from None

    def _create(self, repo_type: str) -> None:
        """Create the repository and its branch if they are missing, and complete `repo_id` with the user.

        It refuses a missing or read-only token, and a public repository where a private one was asked for.
        """
        if not (self.token or get_token()):
            raise InputError("no Hugging Face token was found; run `hf auth login`, or set HF_TOKEN.")
        api = self._api
        user = api.whoami()
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise InputError("the Hugging Face token is read-only; log in with one that can write.")
        if "/" not in self.repo_id:
            self.repo_id = f"{user['name']}/{self.repo_id}"
        where: JsonObject = {"repo_id": self.repo_id, "repo_type": repo_type}
        sdk: Any = "static" if repo_type == "space" else None
        api.create_repo(**where, private=self.private or None, exist_ok=True, space_sdk=sdk)
        api.auth_check(**where, write=True)
        if self.private and not api.repo_info(**where).private:
            raise InputError(
                f"{self.repo_id} exists and is public; make it private on the Hub, or choose another id."
            )
        if self.revision:
            api.create_branch(**where, branch=self.revision, exist_ok=True)

    def _commit(self, folder: Path, contents: Contents) -> str:
        """Commit the files in `contents`, delete those that they replace, and return the commit's URL.

        A dataset's card keeps the Hub's other configurations, and an eval.yaml that the Hub rejects is left
        out. A repository that holds another kind of data or app is refused.
        """
        kind, repo_type, files, replaces = contents
        where: JsonObject = {"repo_id": self.repo_id, "repo_type": repo_type}
        info: Any = self._api.repo_info(**where, revision=self.revision)
        remote = [sibling.rfilename for sibling in info.siblings or ()]

        def download(name: str) -> Path:
            """Return a local copy of a file in the repository."""
            return Path(self._api.hf_hub_download(**where, filename=name, revision=info.sha))

        def create_commit() -> str:
            """Add the files, delete those that they replace, and return the URL."""
            stale = [
                name for name in remote if name not in files and any(fnmatch(name, old) for old in replaces)
            ]
            return self._api.create_commit(
                **where,
                operations=[*starmap(CommitOperationAdd, files.items()), *map(CommitOperationDelete, stale)],
                revision=self.revision,
                parent_commit=info.sha,
                commit_message=f"Publish {kind} from tree-tasks",
            ).commit_url

        if kind in _RIVALS and any(re.fullmatch(_RIVALS[kind], name) for name in remote):
            held = "app" if repo_type == "space" else "data"
            raise InputError(
                f"{self.repo_id} holds another kind of {held}, whose card would be lost; choose another id."
            )
        if kind == "dataset" and CARD_FILE in remote:
            configs = card_configs(read_card(download(CARD_FILE)))
            paths = {config["config_name"]: f"{config['config_name']}/{MANIFEST_FILE}" for config in configs}
            manifests = {name: read_json(download(path)) for name, path in paths.items() if path in remote}
            files |= dataset_descriptions(folder, configs, manifests)
        card = cast(bytes, files[CARD_FILE])
        files[CARD_FILE] = card.replace(HERE.encode(), f'repo_id = "{self.repo_id}"'.encode())
        try:
            return create_commit()
        except BadRequestError as error:
            cause = _explain(error)
            if BENCHMARK_FILE not in files or not re.search(r"eval\.yaml|evaluation_framework", cause):
                raise
            warn(f"the Hub must first approve the benchmark, so {BENCHMARK_FILE} is left out: {cause}")
            del files[BENCHMARK_FILE]
            return create_commit()


def _explain(error: BaseException) -> str:
    """Return one sentence that says why a request to the Hub failed."""
    status = _status(error)
    if isinstance(error, json.JSONDecodeError):  # The client reads a gateway's error page as JSON.
        return "the Hub answered with a web page, so it may be down; wait a few minutes."
    if status == 401:
        return "the Hub refused the token (HTTP 401); run `hf auth login`."
    if status == 429:
        return "the Hub is limiting requests (HTTP 429); wait a few minutes."
    text = str(error) if status == 400 else first_line(error)
    if message := getattr(error, "server_message", None):
        text = f"the Hub refused (HTTP {status}): {message}"
    return " ".join(text.split())[:500].rstrip(".") + "."


def _status(error: BaseException | None) -> int:
    """Return the HTTP status behind an error or its causes, or 0 if there is none."""
    if error is None:
        return 0
    return getattr(getattr(error, "response", None), "status_code", 0) or _status(error.__cause__)
