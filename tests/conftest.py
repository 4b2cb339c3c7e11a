"""No test can reach the real Hub: its address is a stand-in on loopback before any client is imported."""

import atexit
import gc
import os
import shutil
import tempfile

from tests.support.fake_hub import FakeHub

HUB = FakeHub()
HOME = tempfile.mkdtemp(prefix="tree-tasks-tests-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "OPENAI_"))]:
    del os.environ[name]
os.environ.update(
    HF_ENDPOINT=HUB.url,
    HF_HOME=HOME,
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TRL_EXPERIMENTAL_SILENCE="1",
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",
    CUDA_VISIBLE_DEVICES="",
    NO_PROXY="127.0.0.1,localhost",
)

import hypothesis  # noqa: E402
import pytest  # noqa: E402
from filelock import FileLock  # noqa: E402

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The slowest file starts first, so that both workers finish together."""
    items.sort(key=lambda item: item.path.name != "test_processes.py")


def pytest_collection_finish():
    """The libraries stay loaded to the end, so the garbage collector need not walk them again and again."""
    gc.freeze()


@pytest.fixture
def hub(monkeypatch):
    HUB.reset()
    monkeypatch.setenv("HF_TOKEN", "write-token")
    return HUB


@pytest.fixture
def cli(capsys):
    """Run `tree-tasks` in this process. Returns the status, standard output and standard error."""
    from tree_tasks.cli import main

    def run(*argv):
        capsys.readouterr()
        status = main([str(argument) for argument in argv])
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def tiny_lm(tmp_path_factory):
    """`tiny_lm(kind, template)` is the folder of a random model in which an action spans several tokens."""
    from functools import cache

    from tests.support.models import save_tiny_lm

    return cache(lambda kind, template=None: save_tiny_lm(tmp_path_factory.mktemp(kind), kind, template))


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory, tiny_lm):
    """The folder of a random BERT."""
    import torch
    from transformers import AutoModel, AutoTokenizer, BertConfig

    folder, tokenizer = (
        tmp_path_factory.mktemp("bert"),
        AutoTokenizer.from_pretrained(tiny_lm("gpt2"), pad_token="<|im_end|>"),
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8, "initializer_range": 1.0}
    for part in (AutoModel.from_config(BertConfig(vocab_size=len(tokenizer), **sizes)), tokenizer):
        part.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session", autouse=True)
def quick_training():
    """A run would take every core from the other worker, and spend most of its time collecting garbage."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("training.runs.run.usable_cores", lambda: 1)
        patch.setattr(gc, "collect", lambda *_: 0)
        patch.setattr("agents.reporting.plotting.write_curves", lambda *_, **__: None)  # See test_pages.py.
        yield


@pytest.fixture(scope="session")
def shared(tmp_path_factory, worker_id):
    """`shared(name, build)` is a folder that the first worker to ask for it builds. Do not write to it."""
    base = tmp_path_factory.getbasetemp()

    def get(name, build):
        place = (base if worker_id == "master" else base.parent) / name
        with FileLock(place.with_suffix(".lock")):
            if not (place / "built").exists():
                build(place / "run")
                (place / "built").touch()
        return place / "run"

    return get


def trained_with(flags):
    def build(folder):
        from tree_tasks.cli import main

        assert main(["train", "--output_dir", str(folder), *flags.split()]) == 0

    return build


@pytest.fixture(scope="session")
def short_run(shared):
    """A finished run of the real command, on depth 1 only."""
    flags = (
        "--depths 1 --max_steps 240 --base_steps 400 --base_lengths 8 16 --max_positions 512 --name_pool 256 "
        "--eval_depths 1 2 --eval_episodes 200"
    )
    return shared("short", trained_with(flags))


@pytest.fixture(scope="session")
def paper_run(shared):
    """A short run of the paper's model, with few names so that it learns."""
    return shared("paper", trained_with("--config paper --name_pool 40 --max_steps 300 --eval_episodes 200"))


@pytest.fixture(scope="session")
def caller(shared, tiny_lm):
    """The folder of a tiny chat agent that has had the warm-up, and so mostly writes calls."""
    from agents.families.loading import load_model
    from tests.support.models import teach_syntax
    from training import PPOConfig

    def build(folder):
        model, tokenizer, _ = load_model(tiny_lm("llama", "drops_calls"))
        args = PPOConfig(str(folder), format="chat", max_new_tokens=20, train_embeddings=True, use_cpu=True)
        teach_syntax(model, tokenizer, args, 150, (1, 2, 200, 400)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    return str(shared("caller", build))


@pytest.fixture(scope="module")
def browser():
    """Chromium. Only CI fails for want of it."""
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as chromium:
        yield chromium


@pytest.fixture
def page(browser):
    """A new page that may raise no error and load nothing."""
    page, trouble = browser.new_page(), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on(
        "request",
        lambda request: request.url.startswith(("file:", "data:", "blob:")) or trouble.append(request.url),
    )
    yield page
    page.close()
    assert not trouble


@pytest.fixture(scope="session")
def demo(shared):
    """The page of the bundled agent's playground."""
    from tree_tasks.cli import main

    return shared("demo", lambda folder: main(["demo", "--output_dir", str(folder)])) / "index.html"
