"""The long-running counting process: settings, camera workers and their supervisor."""
