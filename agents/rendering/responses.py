from agents.policies.writing import ReplyReader as ReplyReader
