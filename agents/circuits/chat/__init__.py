"""The analysis of an agent that reads text: which heads fetch each fact and in which interfaces."""
