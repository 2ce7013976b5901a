"""`window`: each row gathers its neighbours, and goals from later in its sequence."""
