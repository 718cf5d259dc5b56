"""Reference costs and traces for chips that are not at hand. Nothing here was run on a device."""
