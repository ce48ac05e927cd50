"""The daemon that offers data sets, checks jobs and supervises their workers."""
