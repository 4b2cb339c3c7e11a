from agents.trajectory import Batch as Batch
from agents.trajectory import Choice as Choice
from agents.trajectory import Trajectory as Trajectory
