# A control for smollm2-search-depth2: the same budget, with no steering vectors and no switches.
extends: smollm2-search-depth2
switches: false
