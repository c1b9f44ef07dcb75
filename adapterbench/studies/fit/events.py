"""What the worker of `fit` reports."""

from adapterbench.schema.messages import Message
from adapterbench.schema.training import Prediction


class Predicted(Message):
    job: str
    prediction: Prediction
