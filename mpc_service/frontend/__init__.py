"""The front end: takes jobs over REST, schedules them on the nodes, and adds up what they release."""
