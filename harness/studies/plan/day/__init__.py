"""A plan for a curve: the replicas for each part of the day, and an autoscaler that keeps up with it."""
