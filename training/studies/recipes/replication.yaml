# The default recipe on further seeds, which are scored at depth 4 and not analysed.
eval_depths: [4]
analyze: false
