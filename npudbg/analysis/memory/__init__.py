"""Memory over time, from memory events alone: layouts, verdicts and what-if."""
