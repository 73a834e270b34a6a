"""Where programs run: devices, meshes, hosts and buckets."""
