"""The engine: one loop that knows no task, file format or tracker."""
