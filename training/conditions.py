from training.options import Values as Values
from training.options import defaults_of as defaults_of
