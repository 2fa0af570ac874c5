"""An exported model behind HTTP, by the contract of SageMaker's endpoints and batch transforms."""
