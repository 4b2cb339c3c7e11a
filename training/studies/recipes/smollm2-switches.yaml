# A control for smollm2-search-depth2: the same budget, with steering vectors and switches.
extends: smollm2-search-depth2
switches: true
