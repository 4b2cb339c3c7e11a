# A control for ranked: without a discount, no order pays more than another.
extends: ranked
gamma: 1.0
