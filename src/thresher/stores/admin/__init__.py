"""What operators read and change: status, history, dead letters, pauses and renames."""
