"""gRPC streams between the workers of a job."""
