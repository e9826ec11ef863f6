"""MiniCPM-o 4.5, which hears, sees and speaks, in turns or while it listens."""
