"""One package per framework. The registry imports a module only when it is needed."""
