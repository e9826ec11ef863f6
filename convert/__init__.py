"""From published files to Flax modules: readers, name tables and the Orbax store. No checkpoint's code is ever run."""
