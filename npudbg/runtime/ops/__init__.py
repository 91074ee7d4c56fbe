"""The operations, one file for each family. Front ends and replays change the state through these."""
