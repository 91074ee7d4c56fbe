"""Words for codes and findings, for simulated and real runs alike."""
