"""What happens when: the event loop, replicas and routers."""
