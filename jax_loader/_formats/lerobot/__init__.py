"""LeRobot datasets, versions 2 and 3: a row of Parquet for each frame, and a video for each camera."""
