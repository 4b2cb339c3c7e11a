"""Does one circuit search in every interface, and which heads rank entries by the query?"""

from pathlib import Path

from matplotlib.figure import Figure

from agents.circuits import analyze
from agents.circuits.chat.figures import heads_by_interface
from agents.circuits.chat.verdict import holds
from agents.circuits.report import CIRCUIT_FILE
from training.studies.chat import AGENT, SWITCHED_OFF, without_switches
from training.studies.study import Result, Results, Run, Study
from tree_tasks.storage.files import read_json

INTERFACE = "files"
TEXT = """\
{% if "bundled-chat" in results %}
{% set circuit = results["bundled-chat"][0].chat_circuit %}
{% set home = circuit.interfaces[0] %}

## The chat agent's heads

**The same few of its 270 heads search in three interfaces that the agent never trained in, but not in `updown`.** The history and failure heads that `files` picks do the same jobs
in `browser` and `website`. In `updown`, where children have only numbers, those history heads have no part, and those failure heads have a small one. By the rule, the circuit is `{{ circuit.sameness }}` the same.

![Each head's share of a role's effect, by interface](results/chat_circuit.png)

```bash
tree-tasks analyze --model bundled-chat --interface {{ home.name }} --seed {{ circuit.seed }} --output_dir runs/chat-circuit
```

The heads are chosen in `{{ home.name }}`, and then made to read a counterfactual in each interface. [The manual](circuits.md#chat-agents) has the
method and the rule. Each row has {{ circuit.probes }} decisions that had no part in choosing the heads. A role cannot be tested where the agent's decision does not follow its fact.

| Interface | Role | Gap in nats | Heads | Their share of it | The role's mistake | Without the heads | Without random heads | Also picked there | Holds |
| --- | --- | --- | --- | --- | --- | --- | --- | --- | --- |
{% for each in circuit.interfaces %}
{% for role, found in each.roles.items() %}
{% set chosen, removal = home.roles[role].heads, found.removal %}
{% set where = circuit.ranked_in if role == "ranking" else each %}
| {{ where.name ~ ("" if where.trained else ", never trained in") }} | {{ role }} | {{ estimate(found.gap) }} | {{ chosen | heads if each is sameas home and chosen }} | {% if removal %}{{ estimate(removal.share) }} | {{ estimate(removal.intact_mistake) }} | {{ estimate(removal.mistake) }} | {{ estimate(removal.random_mistake) }} | {{ "" if each is sameas home else found.heads | select("in", chosen) | list | length ~ " of " ~ chosen | length }} | {{ "yes" if holds(found) else "**no**" }} |{% else %}- | - | - | - | - | untested |{% endif %}

{% endfor %}
{% endfor %}

**Ranking is not cleanly apart from history.** The history heads can be blinded without harm to the first choice, and the agent then repeats that choice, as predicted.
But the ranking heads include {{ home.roles.ranking.heads | select("in", home.roles.history.heads) | list | length }} of the history heads, so blinding them brings repeats too. It moves the first choice towards chance, which is 0.33, though the intervals overlap.

| Heads that read no history and an unrelated query | First choice right | Names an entry | Repeats a choice that failed |
| --- | --- | --- | --- |
{% for each in circuit.blindings %}
| {{ each.heads }} | {{ estimate(each.first_choice_right) }} | {{ estimate(each.names_an_entry) }} | {{ estimate(each.repeats_it) }} |
{% endfor %}

**The history heads are the warm-up's work.** PPO trained only layers 22 to 29, and those heads lie below. The warm-up also told some heads where to look, L15H6 and L17H0 among them,
with separate heads for named and for numbered children. So this analysis does not show that reward formed them. Several of the failure heads do lie in PPO's layers.

{% set off = results["bundled-chat"][0].without_switches.interfaces[0].roles %}
**Reward's work is to make the agent act on those facts.** With [its switches set back to zero](#controls-for-the-chat-model), the gap in `{{ home.name }}` falls to {{ estimate(off.history.gap) }} for history,
{{ estimate(off.failure.gap) }} for failure and {{ estimate(off.ranking.gap) }} for ranking. The small gap for history is then carried by {{ off.history.heads | heads }}, and no small set of heads carries that for failure.
That copy stands in for the model before PPO, which was not analysed. `tree-tasks study --only chat_circuit` makes the copy and analyses it.
{% endif %}
"""


def circuit(run: Run, folder: Path) -> Result:
    def analysed(model: str | Path, name: str) -> Result:
        if not (folder / name / CIRCUIT_FILE).exists():
            analyze(model, folder / name, interface=INTERFACE)
        return read_json(folder / name / CIRCUIT_FILE)

    without = analysed(without_switches(folder), f"{SWITCHED_OFF}-circuit")
    return {
        "chat_circuit": analysed(run.recipe, "circuit"),
        "without_switches": without | {"model": SWITCHED_OFF},
    }


def _figure(results: Results) -> Figure:
    return heads_by_interface(results[AGENT.recipe][0]["chat_circuit"])


STUDY = Study([AGENT], [], TEXT, {"holds": holds}, circuit, _figure, ("chat_circuit", "without_switches"))
