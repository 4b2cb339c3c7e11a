"""A variant of the environment, in which a node says so if the agent has been there before.

tree-tasks train --environment examples/breadcrumbs.py:Breadcrumbs --output_dir runs/crumbs
tree-tasks evaluate --environment examples/breadcrumbs.py:Breadcrumbs --model runs/crumbs --output_dir runs/e
"""

from tree_tasks import Episode, Observation


class Breadcrumbs(Episode):
    words = ("visited",)
    extra_rules = "An open node that you come back to shows as visited."

    def observe(self, node: int) -> Observation:
        status, name = super().observe(node)
        earlier = [0, *(step.node for step in self.steps)][:-1]
        return Observation("visited" if status == "open" and node in earlier else status, name)
