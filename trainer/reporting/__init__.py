"""What a run tells its folder, the console and Prometheus. Nothing here changes what is trained."""
