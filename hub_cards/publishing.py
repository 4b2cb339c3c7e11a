"""Publishing a folder on the Hugging Face Hub, in one commit."""

import json
import os
import re
import shlex
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import tenacity
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import BadRequestError, HFValidationError
from huggingface_hub.utils import httpx, validate_repo_id

from agents.families.loading import folder_of
from hub_cards import cards
from hub_cards.cards import HERE
from hub_cards.contents import Contents, gather
from hub_cards.leaderboard import BENCHMARK_FILE, SCORES_FILE, benchmark_files, scores_file
from hub_cards.manifest import MANIFEST_FILE, read_manifest
from tree_tasks.cli.terminal import program
from tree_tasks.errors import InputError, first_line, warn
from tree_tasks.storage.folders import CARD_FILE, OutputFolder

RETRY_DELAYS = (1, 4)
_FAILURES = (httpx.HTTPError, OSError, RuntimeError, ValueError)
T = TypeVar("T")


class Pushed(NamedTuple):
    files: dict[str, int]
    """The size of each file, by its path in the repository."""
    url: str | None
    """The commit; None in a dry run."""
    card: str


def push(
    folder: str | os.PathLike[str],
    repo_id: str,
    *,
    private: bool = False,
    revision: str | None = None,
    dry_run: bool = False,
    token: str | None = None,
    dataset_id: str | None = None,
) -> Pushed:
    """Publish an agent, a dataset, evaluation results or a playground.

    An agent first plays the Hub dataset `dataset_id`, if given, for its leaderboards. Otherwise a dry run
    needs no token and no network.
    """
    target = Target(repo_id, private, revision, token)
    path = folder_of(folder)
    with tempfile.TemporaryDirectory() as scratch:
        contents = gather(path, Path(scratch))
        if dataset_id:
            if contents.kind != "agent":
                raise InputError(f"dataset_id gives an agent's scores, but {path} holds no agent.")
            if not dry_run:
                target.check_access()
            contents.files[SCORES_FILE] = scores_file(path, dataset_id, token)
        url = None if dry_run else target.commit(path, contents, dataset_id)
        return Pushed(
            {
                name: len(data) if isinstance(data, bytes) else data.stat().st_size
                for name, data in contents.files.items()
            },
            url,
            cast(bytes, contents.files[CARD_FILE]).decode(),
        )


@dataclass
class Target:
    """A repository to publish to. `revision` is a branch."""

    repo_id: str
    private: bool = False
    revision: str | None = None
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        try:
            validate_repo_id(self.repo_id)
        except HFValidationError:
            raise InputError(
                f"{self.repo_id!r} is not a repository id; use USER/NAME, in letters, digits, '-', '_' and "
                "'.'."
            ) from None

    def check_access(self, repo_type: str = "model") -> None:
        """Create the repository if need be: only that proves that the token may write to it."""
        if not (self.token or get_token()):
            raise InputError("no Hugging Face token was found; run `hf auth login`, or set HF_TOKEN.")
        try:
            _retrying(lambda: self._open(repo_type))
        except InputError:
            raise
        except _FAILURES as error:
            raise InputError(f"cannot publish to {self.repo_id}: {_cause(error)}") from None

    def _open(self, repo_type: str) -> None:
        api = HfApi(token=self.token)
        user = api.whoami()
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise InputError("the Hugging Face token is read-only; log in with one that can write.")
        self.repo_id = self.repo_id if "/" in self.repo_id else f"{user['name']}/{self.repo_id}"
        sdk: Any = "static" if repo_type == "space" else None
        api.create_repo(
            self.repo_id, repo_type=repo_type, private=self.private or None, exist_ok=True, space_sdk=sdk
        )
        api.auth_check(self.repo_id, repo_type=repo_type, write=True)
        if self.private and not api.repo_info(self.repo_id, repo_type=repo_type).private:
            raise InputError(
                f"{self.repo_id} exists and is public; make it private on the Hub, or choose another id."
            )
        if self.revision:
            api.create_branch(self.repo_id, branch=self.revision, repo_type=repo_type, exist_ok=True)

    def commit(self, folder: Path, contents: Contents, dataset_id: str | None = None) -> str:
        try:
            self.check_access(contents.repo_type)
            return _retrying(lambda: self._commit(folder, contents))
        except _FAILURES as error:
            retry = ["push", str(folder), "--repo_id", self.repo_id]
            retry += ["--private"] * self.private + ["--revision", self.revision or ""] * bool(self.revision)
            retry += ["--dataset_id", dataset_id] if dataset_id else []
            cause = error if isinstance(error, InputError) else f"the upload failed: {_cause(error)}"
            raise InputError(
                f"{cause} Nothing in {folder} was changed. To retry: {program()} {shlex.join(retry)}"
            ) from None

    def _commit(self, folder: Path, contents: Contents) -> str:
        api = HfApi(token=self.token)
        where: dict[str, Any] = {"repo_id": self.repo_id, "repo_type": contents.repo_type}
        info: Any = api.repo_info(**where, revision=self.revision)
        remote = [sibling.rfilename for sibling in info.siblings or ()]
        files = dict(contents.files)
        has_configs = any(fnmatch(name, f"*/{MANIFEST_FILE}") for name in remote)
        others = {
            "results": has_configs,
            "dataset": "results.json" in remote,
            "playground": {"app.py", "Dockerfile"} & {*remote},
        }
        if others.get(contents.kind):
            held = "app" if contents.repo_type == "space" else "data"
            raise InputError(
                f"{self.repo_id} holds another kind of {held}, whose card would be lost; choose another id."
            )
        if contents.kind == "dataset":
            files |= _merged_files(
                folder,
                remote,
                lambda name: Path(api.hf_hub_download(**where, filename=name, revision=info.sha)),
            )
        card = files[CARD_FILE]
        assert isinstance(card, bytes)
        files[CARD_FILE] = card.replace(HERE.encode(), f'repo_id = "{self.repo_id}"'.encode())
        stale = [
            name
            for name in remote
            if name not in files and any(fnmatch(name, pattern) for pattern in contents.replaces)
        ]

        def create() -> str:
            operations: list[Any] = [
                *(CommitOperationAdd(name, data) for name, data in files.items()),
                *map(CommitOperationDelete, stale),
            ]
            commit = api.create_commit(
                **where,
                operations=operations,
                revision=self.revision,
                parent_commit=info.sha,
                commit_message=f"Publish {contents.kind} from tree-tasks",
            )
            return str(commit.commit_url)

        try:
            return create()
        except BadRequestError as error:
            if BENCHMARK_FILE not in files or not re.search(
                r"eval\.yaml|evaluation_framework", _cause(error)
            ):
                raise
            warn(
                f"the Hub must first approve the benchmark, so {BENCHMARK_FILE} is left out: {_cause(error)}"
            )
            del files[BENCHMARK_FILE]
            contents.files.pop(BENCHMARK_FILE, None)
            return create()


def _cause(error: BaseException) -> str:
    status = _status(error)
    said = getattr(error, "server_message", None)
    if isinstance(error, json.JSONDecodeError):
        return "the Hub answered with a web page, so it may be down; wait a few minutes."
    known = {
        401: "the Hub refused the token (HTTP 401); run `hf auth login`.",
        429: "the Hub is limiting requests (HTTP 429); wait a few minutes.",
    }
    text = (
        f"the Hub refused (HTTP {status}): {said}"
        if said
        else str(error)
        if status == 400
        else first_line(error)
    )
    return known.get(status or 0) or " ".join(text.split())[:500].rstrip(".") + "."


def _merged_files(folder: Path, remote: list[str], download: Callable[[str], Path]) -> dict[str, bytes]:
    """A card and leaderboards for the configurations in the repository and those being added."""
    ours = OutputFolder(folder, "dataset")
    existing = cards.card_configs(cards.read_card(download(CARD_FILE))) if CARD_FILE in remote else []
    listed = [f"{config['config_name']}/{MANIFEST_FILE}" for config in existing]
    manifests = [
        *(read_manifest(download(name)) for name in listed if name in remote),
        *cards.local_configs(ours),
    ]
    manifests = list({manifest["config_name"]: manifest for manifest in manifests}.values())
    card = cards.dataset_card(manifests, existing, edited=cards.edited_dataset_card(ours))
    return benchmark_files(manifests) | {CARD_FILE: card.encode()}


def _status(error: BaseException | None) -> int | None:
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


def _retrying(attempt: Callable[[], T]) -> T:
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_DELAYS)),
        stop=tenacity.stop_after_attempt(len(RETRY_DELAYS) + 1),
        reraise=True,
    )
    return retrying(attempt)


def _may_pass(error: BaseException) -> bool:
    """A dropped connection, a 429, a 5xx, or a commit that another one overtook (412)."""
    status = _status(error) or 0
    is_dropped = any(isinstance(cause, httpx.TransportError) for cause in (error, error.__cause__))
    # The client reads a gateway's error page as JSON before it looks at the status.
    return is_dropped or isinstance(error, json.JSONDecodeError) or status in (412, 429) or status >= 500
