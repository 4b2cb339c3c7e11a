"""Loading models, and running them on growing transcripts."""
