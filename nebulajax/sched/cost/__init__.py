"""What jobs and copies cost: a profile, its correction while serving, and a deployment's pace."""
