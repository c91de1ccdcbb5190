"""Tables and plots of a sweep folder. Nothing here needs the config or a device."""
