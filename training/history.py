from training.preparing import history_of as history_of
