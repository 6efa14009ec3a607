from django import template

from webapp.launching.next_steps import next_step

register = template.Library()
register.filter(next_step)
