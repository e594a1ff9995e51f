"""The uncertainty of a computed quantity, from that of its inputs."""
